import { main } from './cli/main.ts';

// Explicit, since an open terminal or connection would otherwise keep the process alive.
process.exit(await main(process.argv.slice(2)));
