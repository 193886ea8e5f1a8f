import { usageError } from '../engine/errors.ts';
import { type Finding, fail, isWaived, pass, warn } from '../engine/findings.ts';
import { nameOf } from '../settings/setting.ts';
import { SETTINGS, type Settings } from '../settings/table.ts';
import { AGENT_NAMESPACES } from './component.ts';
import { COMPONENTS } from './list.ts';
import { askedSize, type Capacity, chooseSize, fits, neededFor, SIZES } from './monitoring/sizes.ts';

const SIZE_CHECK = 'monitoring.size';

/** Throws for settings that auto-install would overrule, and warns of what it does. */
export function checkAutoInstall(settings: Settings): Finding[] {
  if (!settings.autoInstall) return [];
  const off = COMPONENTS.find(({ setting }) => settings[setting] === false)?.setting;
  if (off) {
    const flag = nameOf(off, SETTINGS[off]);
    throw usageError(
      'auto-install-conflict',
      `Auto-install is on and ${flag} is off, but the agent's auto-install is all or nothing: it would install ${flag} anyway.`,
      `Give --no-auto-install, or --${flag}.`,
    );
  }
  if (settings.monitoringNamespace !== AGENT_NAMESPACES.monitoring) {
    throw usageError(
      'auto-install-conflict',
      `The agent's auto-install looks only in ${AGENT_NAMESPACES.monitoring}, and would install monitoring a second time.`,
      `Give --no-auto-install, or --monitoring-namespace ${AGENT_NAMESPACES.monitoring}.`,
    );
  }
  return [
    warn(
      'auto-install',
      'With auto-install on, the agent opens Ingresses to Prometheus and Loki with no login, and one to Grafana. ' +
        'It uninstalls ingress-nginx and any other Traefik release, moves nginx Ingresses to its own Traefik, ' +
        'and may edit CoreDNS. A k3s that Slipway set up, or a new k3d, runs without its bundled Traefik.',
      'Give --no-auto-install to have the same components with nothing exposed or replaced.',
    ),
  ];
}

const shown = ({ cpus, memoryMb }: Capacity): string =>
  `${cpus} CPU${cpus === 1 ? '' : 's'} and ${Math.round(memoryMb)} MiB`;

/** Whether monitoring goes ahead on this capacity, and what to say of it. */
export function checkSize(
  settings: Settings,
  capacity: Capacity,
  installed: boolean,
): { go: boolean; finding: Finding } {
  const size = chooseSize(settings, capacity);
  const shortOf = (wanted: typeof size): string =>
    `needs ${shown(neededFor(wanted))}, and there are ${shown(capacity)}`;
  if (!fits(size, capacity)) {
    const tooSmall = `This is too small for monitoring, which with Kubernetes ${shortOf(size)}.`;
    const anyway = `--monitoring --skip-check ${SIZE_CHECK}`;
    if (installed || isWaived(SIZE_CHECK, settings)) return { go: true, finding: warn(SIZE_CHECK, tooSmall) };
    if (settings.monitoring || settings.autoInstall) {
      const fix = `Use a larger machine, give --no-monitoring, or try anyway with ${anyway}.`;
      return { go: true, finding: fail(SIZE_CHECK, tooSmall, fix) };
    }
    const fix = `Rerun on a larger machine or with more workers, or try anyway with ${anyway}.`;
    return { go: false, finding: warn(SIZE_CHECK, `${tooSmall} Going on without it.`, fix) };
  }
  const asked = askedSize(settings) ?? size;
  const finding =
    asked === size
      ? pass(SIZE_CHECK, `Monitoring is sized ${size}, and keeps ${SIZES[size].retentionDays} days of data.`)
      : warn(SIZE_CHECK, `Monitoring is sized ${size}, since ${settings.environment} ${shortOf(asked)}.`);
  return { go: true, finding };
}
