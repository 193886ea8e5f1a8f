import type { AppRequest } from '../apps/framework/values.ts';
import { readRequests } from '../apps/list.ts';
import { renderApp, toYaml } from '../apps/render/render.ts';
import type { Caller } from '../engine/caller.ts';
import type { Action, Report } from './action.ts';
import { beforeDownloading } from './recipe-consent.ts';

export async function run(caller: Caller, names: string[]): Promise<Action | Report> {
  const requests = await readRequests(names, caller.settings);
  return beforeDownloading(requests, async () => {
    const [{ app, given }] = requests as [AppRequest];
    const rendered = await renderApp(app, given, caller.settings, caller);
    // It holds no secret, and the redactor would garble examples in the descriptions of CRDs.
    return { json: rendered, text: [{ unredacted: toYaml(rendered).trimEnd() }] };
  });
}
