// Writes gauges for node-exporter's textfile collector, so that Prometheus can monitor Slipway's jobs on the host.

import { join } from 'node:path';
import { type Contents, pathsIn, putFiles } from './files.ts';
import { ROOT_STATE } from './paths.ts';

export const METRICS_DIRECTORY = join(ROOT_STATE, 'metrics');

export interface Gauge {
  name: string;
  help: string;
  /** A gauge without a value is left out. */
  value: number | undefined;
  labels?: Record<string, string>;
}

const escaped = (text: string): string => text.replace(/[\\"]/g, '\\$&').replaceAll('\n', '\\n');

/**
 * Returns the path and text of `NAME.prom`, so that a step can check whether it is current. Without values, the file
 * must not exist.
 */
export function metricsFile(name: string, gauges: Gauge[]): Contents {
  const known = gauges.filter(({ value }) => value !== undefined);
  const lines = [...Map.groupBy(known, (gauge) => gauge.name)].flatMap(([metric, samples]) => [
    `# HELP ${metric} ${samples[0]?.help}`,
    `# TYPE ${metric} gauge`,
    ...samples.map(({ labels = {}, value }) => {
      const pairs = Object.entries(labels).map(([label, text]) => `${label}="${escaped(text)}"`);
      return `${metric}${pairs.length > 0 ? `{${pairs.join(',')}}` : ''} ${value}`;
    }),
  ]);
  return { [join(METRICS_DIRECTORY, `${name}.prom`)]: lines.length > 0 ? `${lines.join('\n')}\n` : undefined };
}

/** Everyone may read the file, since node-exporter does not run as root. */
export function writeMetrics(name: string, gauges: Gauge[]): Promise<void> {
  return putFiles(metricsFile(name, gauges), { mode: 0o644 });
}

/**
 * Lists Slipway's metrics files, including temporary files from killed runs. The user may have other files in the
 * directory.
 */
export async function ownMetricsFiles(): Promise<string[]> {
  const own: string[] = [];
  for (const path of (await pathsIn(METRICS_DIRECTORY)).filter((each) => /\.prom(\.\d+)?$/.test(each))) {
    const start = await Bun.file(path)
      .slice(0, 64)
      .text()
      .catch(() => '');
    const isEmptyDraft = start === '' && !path.endsWith('.prom');
    if (isEmptyDraft || start.startsWith('# HELP slipway_')) own.push(path);
  }
  return own;
}
