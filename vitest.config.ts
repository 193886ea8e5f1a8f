import { defineConfig } from 'vitest/config';

/** As Bun's bundler does. */
const shellAsText = {
  name: 'shell-as-text',
  transform: (text: string, id: string) => (id.endsWith('.sh') ? `export default ${JSON.stringify(text)}` : undefined),
};

export default defineConfig({
  test: {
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
