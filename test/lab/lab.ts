import { hostLayers } from './build/layers.ts';
import { createHost, findHosts } from './host/create.ts';
import type { HostOptions } from './host/spec.ts';
import { Sandbox } from './sandbox.ts';
import { settings } from './settings.ts';

export class Lab {
  readonly settings = settings;
  /** Packets to this address vanish without an answer. */
  readonly blackhole = '10.77.99.1';

  constructor(readonly bridge: Sandbox) {}

  /** Boots a new host. */
  async host(name: string, options: HostOptions = {}) {
    const host = await createHost(this.bridge, name, options, this.settings);
    await host.start();
    return host;
  }

  hosts() {
    return findHosts(this.bridge, this.settings);
  }

  close() {
    return this.bridge.close();
  }
}

export async function buildLab() {
  await hostLayers();
}

/** Starts a lab that ends with this process or, given a name, one that stays up until it is closed. */
export async function startLab({ name }: { name?: string } = {}) {
  await hostLayers();
  return new Lab(await Sandbox.create(name));
}

export const attachLab = async (name: string) => new Lab(await Sandbox.attach(name));
