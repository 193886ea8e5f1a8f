import { setTimeout as delay } from 'node:timers/promises';

const write = (level) => (message) =>
  console.error(
    `time="${new Date().toISOString().replace(/\.\d+/, '')}" level=${level} msg=${JSON.stringify(message)}`,
  );

export const log = { info: write('info'), warn: write('warning'), error: write('error') };

export function fatal(message) {
  write('fatal')(message);
  process.exit(1);
}

/** Retries without a limit until `attempt` stops throwing, as k3s does. */
export async function retry(attempt, intervalMs, report = (_error) => {}) {
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      report(error);
      await delay(intervalMs);
    }
  }
}
