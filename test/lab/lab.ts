import { hostLayers } from './build/layers.ts';
import { type ClusterOptions, startCluster } from './cluster.ts';
import { createHost, findHosts } from './host/create.ts';
import type { HostOptions } from './host/spec.ts';
import { registryImages } from './images/list.ts';
import { Registry } from './images/registry.ts';
import { dockerDataLayer, kindNodeImage, loadNodeImage } from './kind/node-image.ts';
import { mirrorFiles } from './mirror/publishers.ts';
import { Sandbox } from './sandbox.ts';
import { remote, remoteFiles, startServices } from './services/client.ts';
import type { Dns } from './services/dns.ts';
import type { PipeOps } from './services/pipeops.ts';
import type { ForwardProxy } from './services/proxy.ts';
import { nodeImage, settings } from './settings.ts';

export class Lab {
  readonly settings = settings;
  /** Packets to this address are dropped without a response. */
  readonly blackhole = '10.77.99.1';
  readonly dns;
  readonly mirror;
  readonly releases;
  readonly registry;
  readonly pipeops;
  readonly proxy;

  constructor(readonly bridge: Sandbox) {
    this.dns = remote<Dns>(bridge, 'dns');
    this.mirror = remoteFiles(bridge, 'mirror', settings.SLIPWAY_MIRROR);
    this.releases = remoteFiles(bridge, 'releases', settings.SLIPWAY_RELEASE_URL);
    this.registry = new Registry(bridge);
    this.pipeops = remote<PipeOps>(bridge, 'pipeops');
    this.proxy = remote<ForwardProxy, { url: string }>(bridge, 'proxy', { url: 'http://proxy.lab.test:3128' });
  }

  /** Boots a new host, which also has the DNS name NAME.hosts.lab.test. */
  async host(name: string, options: HostOptions = {}) {
    const host = await createHost(this.bridge, name, options, this.settings);
    if (options.docker) {
      await loadNodeImage(host);
      await this.registry.push(nodeImage, await kindNodeImage());
    }
    await this.dns.set(`${name}.hosts.lab.test`, host.address);
    await host.start();
    return host;
  }

  hosts() {
    return findHosts(this.bridge, this.settings);
  }

  /** Boots a host with a cluster that Slipway did not create. */
  cluster(name = 'cluster', options: ClusterOptions = {}) {
    return startCluster(this, name, options);
  }

  close() {
    return this.bridge.close();
  }
}

export async function buildLab() {
  await hostLayers();
  await Promise.all([mirrorFiles(), registryImages()]);
  await dockerDataLayer();
}

/** Starts a lab that stops when this process exits. A lab with a name runs until it is closed. */
export async function startLab({ name }: { name?: string } = {}) {
  const [files, images] = await Promise.all([mirrorFiles(), registryImages()]);
  const lab = new Lab(await Sandbox.create(name));
  try {
    await Promise.all([startServices(lab.bridge), lab.registry.start()]);
    await lab.mirror.publish(files);
    for (const [ref, image] of images) await lab.registry.push(ref, image);
  } catch (error) {
    await lab.close();
    throw error;
  }
  return lab;
}

export const attachLab = async (name: string) => new Lab(await Sandbox.attach(name));
