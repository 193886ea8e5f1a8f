import { main } from './cli/main.ts';
import { AS_USER, becomeUser } from './host/user.ts';

const argv = process.argv.slice(2);
if (process.env[AS_USER]) becomeUser(process.env[AS_USER], argv);
// Explicit, since an open terminal or connection would otherwise keep the process alive.
process.exit(await main(argv));
