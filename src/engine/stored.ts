import type * as z from 'zod/mini';

/** Opens something that Slipway stored. Undefined if it is damaged; a format after `newest` throws `tooNew`. */
export function parseVersioned<T>(
  text: string,
  schema: z.ZodMiniType<T>,
  newest: number,
  tooNew: (format: number) => Error,
): T | undefined {
  let data: { format?: unknown } | null;
  try {
    data = JSON.parse(text);
  } catch {
    return undefined;
  }
  if (typeof data?.format === 'number' && data.format > newest) throw tooNew(data.format);
  return schema.safeParse(data).data;
}
