import { shown } from '../../../download/failures.ts';
import { type HttpResponse, httpRequest } from '../../../download/http.ts';
import { SlipwayError } from '../../../engine/errors.ts';
import { doneIf } from '../../../engine/plan.ts';
import { parseJson, type Values, valueAt } from '../../../engine/values.ts';
import { type AppStep, nameOfStep, type StepName } from '../app.ts';
import { type Probe, wait } from './wait.ts';

const ANSWER_MS = 10_000;

interface HttpSpec extends StepName {
  url: string;
  /** The default is GET. Any other method is assumed to change something. */
  method?: string;
  headers?: Record<string, string>;
  /** Sent as JSON. */
  body?: unknown;
  /** The default is any 2xx status. `json` maps dotted paths to their expected values. */
  expect?: { status?: number; text?: string; json?: Record<string, unknown> };
  /** Reads input values from the response. */
  capture?(answer: unknown): Values;
}

/**
 * A plain GET is a probe, which is repeated until it gets the expected response. A call that captures or changes
 * something is made once, and is repeated only when the request changes. A dry run makes neither kind of call.
 */
export function http(spec: HttpSpec): AppStep {
  const { url, method = 'GET', body } = spec;
  const headers = { ...(body !== undefined && { 'content-type': 'application/json' }), ...spec.headers };
  const options = { method, headers, body: body === undefined ? undefined : JSON.stringify(body), stallMs: ANSWER_MS };

  if (method === 'GET' && !spec.capture) {
    const until: Probe = async ({ settings, signal }) => {
      try {
        const problem = problemWith(await httpRequest(url, options, settings, signal), spec);
        return problem ? { message: `${shown(url)} ${problem}` } : undefined;
      } catch (error) {
        if (!(error instanceof SlipwayError)) throw error;
        return { message: `${shown(url)} does not respond`, evidence: error.evidence ?? error.message };
      }
    };
    return wait({ ...spec, until, online: true });
  }

  const parameters = [url, options];
  return {
    ...nameOfStep(spec),
    inspect: async ({ record }) => doneIf(record.isMarked(spec.id, parameters)),
    async apply({ settings, signal, record, learn }) {
      const response = await httpRequest(url, options, settings, signal);
      const problem = problemWith(response, spec);
      // The error omits the response body, which may contain credentials.
      if (problem) {
        throw new SlipwayError('app-call-failed', `${method} ${shown(url)} ${problem}.`, {
          fix: 'Check the address and the credentials, then run the same command.',
        });
      }
      if (spec.capture) await learn(spec.capture(parseJson(response.text)));
      await record.mark(spec.id, parameters);
    },
  };
}

function problemWith({ status, text }: HttpResponse, { expect = {} }: HttpSpec): string | undefined {
  if (expect.status ? status !== expect.status : status < 200 || status > 299) return `responds with status ${status}`;
  if (expect.text && !text.includes(expect.text)) return `responds without "${expect.text}"`;
  for (const [path, wanted] of Object.entries(expect.json ?? {})) {
    const found = valueAt(parseJson(text), ...path.split('.'));
    if (String(found) !== String(wanted)) return `returns ${path} as ${found ?? 'nothing'}, not ${wanted}`;
  }
  return undefined;
}
