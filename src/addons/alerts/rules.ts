// Slipway's own alerting rules. The chart brings those for Kubernetes itself.

import { AGENT } from '../../agent/manifests.ts';

/** k3s renews a certificate from 120 days before its end, and older releases from 90, so this means that renewal failed. */
const CERTIFICATE_DAYS = 30;
/** The kubelet evicts pods at 5% on k3s, which is where the chart's own rule begins. */
const LEAST_FREE_SHARE = 0.1;
const DISKS = 'fstype!~"tmpfs|ramfs|"';

function rule(alert: string, severity: string, wait: string, expr: string, summary: string, description: string) {
  return { alert, expr, for: wait, labels: { severity }, annotations: { summary, description } };
}

/** `agentNamespace` is left out where no agent is expected. A node's `instance` label is its name. */
export function ruleGroup(agentNamespace?: string): object {
  const failure = 'max by (instance) (slipway_backup_last_failure_timestamp_seconds)';
  const success = 'max by (instance) (slipway_backup_last_success_timestamp_seconds)';
  const rules = [
    rule(
      'SlipwayBackupFailed',
      'warning',
      '0s',
      `${failure} unless ${success} >= ${failure}`,
      'The last backup failed.',
      'The last backup of {{ $labels.instance }} failed. Run `slipway status` there for the cause.',
    ),
    rule(
      'SlipwayBackupOverdue',
      'critical',
      '5m',
      'time() > max by (instance) (slipway_backup_overdue_timestamp_seconds)',
      'A scheduled backup is overdue.',
      'The scheduled backup of {{ $labels.instance }} is overdue. Run `slipway status` there for the cause.',
    ),
    rule(
      'SlipwayCertificateExpiring',
      'critical',
      '15m',
      `(min by (instance) (slipway_certificate_expiry_timestamp_seconds) - time()) / 86400 < ${CERTIFICATE_DAYS}`,
      'A certificate of k3s was not renewed.',
      'A certificate of k3s on {{ $labels.instance }} has {{ printf "%.0f" $value }} days left. Run `slipway status` there for the fix.',
    ),
    rule(
      'SlipwayCertificateNotRenewed',
      'warning',
      '15m',
      // It is 0 for a certificate that has never been issued.
      'time() - (max by (namespace, name) (certmanager_certificate_renewal_timestamp_seconds) > 0) > 86400',
      'cert-manager has not renewed a certificate.',
      'The renewal of Certificate {{ $labels.namespace }}/{{ $labels.name }} is over a day late. Run `kubectl describe` on it for the cause.',
    ),
    rule(
      'SlipwayDiskAlmostFull',
      'critical',
      '5m',
      `min by (instance, device) (node_filesystem_avail_bytes{${DISKS}} / node_filesystem_size_bytes and node_filesystem_readonly == 0) < ${LEAST_FREE_SHARE}`,
      'A disk is almost full.',
      '{{ $labels.device }} on {{ $labels.instance }} has {{ $value | humanizePercentage }} of its space left.',
    ),
    agentNamespace &&
      rule(
        'SlipwayAgentNotRegistered',
        'critical',
        '10m',
        // The agent's own metrics say "connected" after it has given up. Its supervisor makes it Ready only while it is registered.
        `absent(kube_deployment_status_replicas_available{namespace="${agentNamespace}",deployment="${AGENT}"} > 0)`,
        'The PipeOps agent is not registered.',
        `The PipeOps agent in ${agentNamespace} is not registered, or is gone, or kube-state-metrics is down. Run \`slipway status\` for the cause.`,
      ),
  ];
  return { name: 'slipway', rules: rules.filter(Boolean) };
}
