import { type BundleFile, verifyBundle } from '../../bundle/open.ts';
import { path } from '../../settings/parsers.ts';
import { describeBundle, megabytes } from '../bundle/describe.ts';
import { table } from '../output/text.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  const file = path(session.operands[0] || '.');
  const bundle = await verifyBundle(file, session.signal);
  Object.assign(session.result, { file, bundle });
  const rows = bundle.files.map((each) => [each.sha256.slice(0, 12), megabytes(each.size), titleOf(each)]);
  session.say(`${describeBundle(bundle)}\n\n${table(rows)}\n\nEvery file matches its digest.`);
}

function titleOf(file: BundleFile): string {
  if (file.kind === 'image') return file.image;
  return file.kind === 'download' ? file.address : file.name;
}
