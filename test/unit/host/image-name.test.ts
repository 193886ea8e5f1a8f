import { expect, test } from 'vitest';
import { isLatest, nameOnNode, parseImage } from '../../../src/host/image-name.ts';

test.each([
  ['agent', { name: 'agent' }, true, 'docker.io/library/agent:latest'],
  [
    'index.docker.io/agent:latest',
    { name: 'index.docker.io/agent', tag: 'latest' },
    true,
    'docker.io/library/agent:latest',
  ],
  ['host:5000/agent', { name: 'host:5000/agent' }, true, 'host:5000/agent:latest'],
  ['host:5000/agent:v1', { name: 'host:5000/agent', tag: 'v1' }, false, 'host:5000/agent:v1'],
  ['a/b:latest@sha256:1', { name: 'a/b', tag: 'latest', digest: 'sha256:1' }, false, 'docker.io/a/b@sha256:1'],
])('%s is read alike for every purpose', (image, parts, latest, onNode) => {
  expect([parseImage(image), isLatest(image), nameOnNode(image)]).toEqual([parts, latest, onNode]);
});
