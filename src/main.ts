import { main } from './cli/main.ts';
import { AS_USER, becomeUser } from './host/user.ts';

/** The build holds the JIT compiler back, because it took a third of a short run's CPU time. A longer run gets it. */
const SHORT_RUN_MS = 1_000;
setTimeout(() => Bun.unsafe.setJITPolicy(1), SHORT_RUN_MS).unref();

const argv = process.argv.slice(2);
if (process.env[AS_USER]) becomeUser(process.env[AS_USER], argv);
// Explicit, since an open terminal or connection would otherwise keep the process alive.
process.exit(await main(argv));
