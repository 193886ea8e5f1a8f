import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { addresses } from './addresses.ts';

const typeA = 1;
const nxdomain = 3;

/** Resolves *.lab.test, and responds immediately that any other name does not exist. */
export class Dns {
  private readonly records = new Map(Object.entries(addresses).map(([name, ip]) => [`${name}.lab.test`, ip]));
  private readonly asked: { name: string; client: string }[] = [];
  private down = false;

  /** While it is down, no name exists. */
  setDown(down: boolean) {
    this.down = down;
  }

  set(name: string, address: string) {
    this.records.set(name.toLowerCase(), address);
  }

  queries() {
    return this.asked;
  }

  lookup(name: string) {
    return this.records.get(name) ?? (name.endsWith('.lab.test') ? addresses.dns : undefined);
  }

  private answer(query: Buffer, client: string) {
    const labels = [];
    let at = 12;
    for (; query[at]; at += query[at] + 1) labels.push(query.toString('latin1', at + 1, at + 1 + query[at]));
    const name = labels.join('.').toLowerCase();
    this.asked.push({ name, client });
    const address = this.down ? undefined : this.lookup(name);
    const found = address && query.readUInt16BE(at + 1) === typeA;
    const header = [query[0], query[1], 0x85, 0x80 | (address ? 0 : nxdomain), 0, 1, 0, found ? 1 : 0, 0, 0, 0, 0];
    // A pointer to the question's name, type A, class IN, one second to live, four bytes.
    const record = found ? [0xc0, 12, 0, typeA, 0, 1, 0, 0, 0, 1, 0, 4, ...address.split('.').map(Number)] : [];
    return Buffer.from([...header, ...query.subarray(12, at + 5), ...record]);
  }

  async start() {
    const socket = createSocket('udp4', (query, from) =>
      socket.send(this.answer(query, from.address), from.port, from.address),
    );
    await once(socket.bind(53, addresses.dns), 'listening');
  }
}
