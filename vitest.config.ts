import { defineConfig } from 'vitest/config';
import { BaseSequencer, type TestSpecification } from 'vitest/node';

/** As Bun's bundler does. */
const shellAsText = {
  name: 'shell-as-text',
  transform: (text: string, id: string) => (id.endsWith('.sh') ? `export default ${JSON.stringify(text)}` : undefined),
};

/** Files start largest first. These are small and run long, so they would end the run alone, with a core idle. */
class LongestFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]) {
    const isLong = ({ moduleId }: TestSpecification) => /e2e\/(apps|data-model)\.test\.ts$/.test(moduleId);
    const sorted = await super.sort(files);
    return [...sorted.filter(isLong), ...sorted.filter((file) => !isLong(file))];
  }
}

export default defineConfig({
  test: {
    sequence: { sequencer: LongestFirst },
    // An e2e file runs whole clusters: three at once keep two cores busy, and more only slow each other down.
    maxWorkers: 3,
    projects: [
      { plugins: [shellAsText], test: { name: 'unit', include: ['test/unit/**/*.test.ts'], testTimeout: 30_000 } },
      {
        test: {
          name: 'e2e',
          include: ['test/e2e/**/*.test.ts'],
          globalSetup: ['test/lab/global-setup.ts'],
          testTimeout: 600_000,
          hookTimeout: 600_000,
        },
      },
      {
        test: {
          name: 'vm',
          include: ['test/vm/**/*.test.ts'],
          globalSetup: ['test/lab/vm/global-setup.ts'],
          // An emulated VM keeps both of two cores busy.
          fileParallelism: false,
          sequence: { groupOrder: 1 },
          testTimeout: 1_800_000,
          hookTimeout: 1_800_000,
        },
      },
    ],
  },
});
