import type { KnipConfig } from 'knip';

/**
 * scripts/test.sh runs knip twice. The second run has --production, which ignores the tests, so it also finds code
 * that only a test uses. An entry that ends in "!" belongs to that run too.
 */
export default ({ production }: { production?: boolean }): KnipConfig => ({
  entry: [
    'src/main.ts!',
    'scripts/*.ts!',
    // Shell scripts start these, or the lab bundles them by their paths.
    'test/**/main.ts',
    'test/lab/{cli,demo,kubeconfig-proxies}.ts',
    'test/lab/apps/{kubenest-backend,operator}.ts',
    'test/unit/lab/steps.example.ts',
  ],
  project: ['{src,scripts}/**/*.ts!', 'test/**/*.ts'],
  // A module may export a function that it uses itself, so that a unit test can call it.
  ignoreExportsUsedInFile: production,
  // scripts/build starts Bun by its path, so no production file imports it.
  ignoreDependencies: production ? ['bun'] : [],
  // The tests start system tools, which no npm package provides.
  exclude: ['binaries'],
});
