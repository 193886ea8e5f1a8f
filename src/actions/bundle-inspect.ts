import { type BundleFile, describeBundle, megabytes, verifyBundle } from '../bundle/open.ts';
import type { Caller } from '../engine/caller.ts';
import { path } from '../settings/parsers.ts';
import type { Report } from './action.ts';

export async function run({ signal }: Caller, [operand]: string[]): Promise<Report> {
  const file = path(operand || '.');
  const bundle = await verifyBundle(file, signal);
  const table = bundle.files.map((each) => [each.sha256.slice(0, 12), megabytes(each.size), titleOf(each)]);
  return {
    json: { file, bundle },
    text: [{ table: describeBundle(bundle) }, '', { table }, '\nEvery file matches its digest.'],
  };
}

function titleOf(file: BundleFile): string {
  if (file.kind === 'image') return file.image;
  return file.kind === 'download' ? file.address : file.name;
}
