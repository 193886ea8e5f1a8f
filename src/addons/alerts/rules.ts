// Slipway's own alerting rules. The rules for Kubernetes itself come with the chart.

import { AGENT } from '../../agent/manifests.ts';

/**
 * k3s renews a certificate 120 days before it expires (90 in older releases), so fewer days mean that renewal failed.
 */
const CERTIFICATE_DAYS = 30;
/** The chart's own rule only fires at 5% free, when the kubelet of k3s already evicts pods. */
const LEAST_FREE_SHARE = 0.1;
const DISKS = 'fstype!~"tmpfs|ramfs|"';

function rule(alert: string, severity: string, wait: string, expr: string, summary: string, description: string) {
  return { alert, expr, for: wait, labels: { severity }, annotations: { summary, description } };
}

/** `agentNamespace` is omitted if no agent is expected. A node's `instance` label is its name. */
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
      'The last backup of {{ $labels.instance }} failed. Run `slipway status` on that host to see the cause.',
    ),
    rule(
      'SlipwayBackupIncomplete',
      'warning',
      '0s',
      'max by (instance) (slipway_backup_missing_volumes) > 0',
      'The last backup does not include every volume.',
      'The last backup of {{ $labels.instance }} does not include every PVC. Run `slipway status` on that host to see which are missing.',
    ),
    rule(
      'SlipwayBackupOverdue',
      'critical',
      '5m',
      'time() > max by (instance) (slipway_backup_overdue_timestamp_seconds)',
      'A scheduled backup is overdue.',
      'The scheduled backup of {{ $labels.instance }} is overdue. Run `slipway status` on that host to see the cause.',
    ),
    rule(
      'SlipwayCertificateExpiring',
      'critical',
      '15m',
      `(min by (instance) (slipway_certificate_expiry_timestamp_seconds) - time()) / 86400 < ${CERTIFICATE_DAYS}`,
      'A certificate of k3s was not renewed.',
      'A certificate of k3s on {{ $labels.instance }} has {{ printf "%.0f" $value }} days left. Run `slipway status` on that host to see how to renew it.',
    ),
    rule(
      'SlipwayCertificateNotRenewed',
      'warning',
      '15m',
      // The timestamp is 0 for a certificate that has never been issued.
      'time() - (max by (namespace, name) (certmanager_certificate_renewal_timestamp_seconds) > 0) > 86400',
      'cert-manager has not renewed a certificate.',
      'The renewal of Certificate {{ $labels.namespace }}/{{ $labels.name }} is over a day late. Run `kubectl describe` on it to see the cause.',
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
        // The agent's own metrics still say "connected" after it has stopped retrying. The supervisor reports the pod
        // as Ready only while the agent is registered.
        `absent(kube_deployment_status_replicas_available{namespace="${agentNamespace}",deployment="${AGENT}"} > 0)`,
        'The PipeOps agent is not registered.',
        `The PipeOps agent in ${agentNamespace} is not registered, or was deleted, or kube-state-metrics is down. Run \`slipway status\` to see the cause.`,
      ),
  ];
  return { name: 'slipway', rules: rules.filter(Boolean) };
}
