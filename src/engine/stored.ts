import type * as z from 'zod/mini';
import { SlipwayError } from './errors.ts';
import { parseJson } from './values.ts';

/** Opens something that Slipway stored. Undefined if it is damaged; a format after `newest` throws `tooNew`. */
export function parseVersioned<T>(
  text: string,
  schema: z.ZodMiniType<T>,
  newest: number,
  tooNew: (format: number) => Error,
): T | undefined {
  const data = parseJson<{ format?: unknown } | null>(text);
  if (typeof data?.format === 'number' && data.format > newest) throw tooNew(data.format);
  return schema.safeParse(data).data;
}

/** The usual `tooNew`. */
export function writtenByNewer(code: string, where: string): (format: number) => SlipwayError {
  return (format) =>
    new SlipwayError(code, `${where} was written by a newer Slipway (format ${format}).`, {
      fix: 'Install the newest Slipway and run the same command.',
    });
}
