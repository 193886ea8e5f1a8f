import { renderApp, toYaml } from '../../apps/render/render.ts';
import { readRequests } from '../apps/install.ts';
import type { Session } from '../session.ts';

export async function run(session: Session): Promise<void> {
  for (const { app, given } of await readRequests(session, session.operands)) {
    const rendered = await renderApp(app, given, session.settings, session.activity);
    Object.assign(session.result, rendered);
    // It holds no secret, and the redactor would garble examples in the descriptions of CRDs.
    session.reveal(toYaml(rendered).trimEnd());
  }
}
