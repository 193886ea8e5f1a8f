// The parts share one cluster, and none depends on another.
import { describe } from 'vitest';
import { useBench } from './apps/bench.ts';
import { jumpstarterTests } from './apps/jumpstarter.ts';
import { kleymTests } from './apps/kleym.ts';
import { kubenestTests } from './apps/kubenest.ts';
import { realManifestTests } from './apps/real-manifests.ts';
import { recipeTests } from './apps/recipes.ts';

const bench = useBench();

describe('recipes', () => recipeTests(bench));
describe('Jumpstarter', () => jumpstarterTests(bench));
describe('kubenest', () => kubenestTests(bench));
describe('kleym', () => kleymTests(bench));
describe("the vendors' real manifests", () => realManifestTests(bench));
