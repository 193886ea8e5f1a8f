import { publishAgent } from '../agent/publish.ts';
import { publishRestic } from '../backups.ts';
import { once } from '../build/cache.ts';
import { publishCharts } from '../charts/publish.ts';
import { publishK3d } from '../k3d/publish.ts';
import { publishK3s } from '../k3s/publish.ts';
import { publishMinikube } from '../minikube/publish.ts';
import type { Files, Publisher } from './publisher.ts';
import { publishCrane, publishHelm, publishKind, publishKubectl } from './tools.ts';

/** Everything that every lab's mirror serves. */
const publishers: Publisher[] = [
  // Keep one publisher on each line.
  publishKind,
  publishHelm('helm'),
  publishHelm('helm3'),
  publishKubectl,
  publishCrane,
  publishRestic,
  publishAgent,
  publishK3s,
  publishK3d,
  publishMinikube,
  publishCharts,
];

export const mirrorFiles = once(
  async (): Promise<Files> => Object.assign({}, ...(await Promise.all(publishers.map((publish) => publish())))),
);
