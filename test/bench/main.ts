import { buildLab, startLab } from '../lab/lab.ts';
import { backup } from './backup.ts';
import { bundle } from './bundle.ts';
import { agent, apply, kind, monitored } from './cluster.ts';
import { fleet, workers } from './fleet.ts';
import { detect, download } from './host.ts';
import { install } from './install.ts';
import { keep } from './keep.ts';

const USUAL = { detect, agent, monitored, kind, download, bundle, apply, keep };
// These take five minutes or more, so they run only when they are named.
const CASES = { ...USUAL, install, fleet, workers, backup };

const asked = process.argv.length > 2 ? process.argv.slice(2) : Object.keys(USUAL);
if (asked.some((name) => !(name in CASES))) {
  console.error(`usage: scripts/bench [${Object.keys(CASES).join('|')}]...`);
  process.exit(64);
}

await buildLab();
console.log('| Work | Slipway | Baseline | Ratio | Target | |\n|---|---|---|---|---|---|');
for (const name of asked) {
  // These start a fresh lab for each of their runs.
  const lab = ['fleet', 'workers'].includes(name) ? undefined : await startLab();
  try {
    for (const { work, slipway, baseline, target, note } of await CASES[name](lab)) {
      const ratio = slipway / baseline;
      const verdict = [target && (ratio <= target ? 'met' : 'missed'), note].filter(Boolean).join('; ');
      console.log(
        `| ${work} | ${slipway.toPrecision(3)} s | ${baseline.toPrecision(3)} s | ${ratio.toFixed(2)} | ${target ?? 'None'} | ${verdict} |`,
      );
    }
  } finally {
    await lab?.close();
  }
}
