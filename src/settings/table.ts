import type { Setting, ValuesOf } from './setting.ts';
import { AGENT_SETTINGS } from './table/agent.ts';
import { CLUSTER_SETTINGS, JOIN_SETTINGS, NODE_SETTINGS } from './table/cluster.ts';
import { CONTAINER_SETTINGS } from './table/containers.ts';
import { BUNDLE_SETTINGS, DOWNLOAD_SETTINGS } from './table/download.ts';
import { FLEET_SETTINGS, STAGE_SETTINGS } from './table/fleet.ts';
import { MONITORING_SETTINGS } from './table/monitoring.ts';
import { APP_SETTINGS, MAINTENANCE_SETTINGS, REMOVAL_SETTINGS, RUN_SETTINGS } from './table/run.ts';

/** The one table from which flags, variables, config keys, validation and help all come. */
const TABLE = {
  ...AGENT_SETTINGS,
  ...CLUSTER_SETTINGS,
  ...NODE_SETTINGS,
  ...CONTAINER_SETTINGS,
  ...MONITORING_SETTINGS,
  ...APP_SETTINGS,
  ...JOIN_SETTINGS,
  ...FLEET_SETTINGS,
  ...STAGE_SETTINGS,
  ...DOWNLOAD_SETTINGS,
  ...BUNDLE_SETTINGS,
  ...MAINTENANCE_SETTINGS,
  ...REMOVAL_SETTINGS,
  ...RUN_SETTINGS,
};

export type Settings = ValuesOf<typeof TABLE>;
export type SettingKey = keyof Settings;

export const SETTINGS: Record<SettingKey, Setting> = TABLE;

export function keysOf<Group extends Partial<Record<SettingKey, Setting>>>(group: Group): SettingKey[] {
  return Object.keys(group) as SettingKey[];
}

/** The headings of a command's help. A setting under none of them is about the run itself. */
export const TOPICS: Record<string, object[]> = {
  Agent: [AGENT_SETTINGS],
  Cluster: [CLUSTER_SETTINGS, NODE_SETTINGS, CONTAINER_SETTINGS],
  'Monitoring and essentials': [MONITORING_SETTINGS],
  Apps: [APP_SETTINGS],
  Joining: [JOIN_SETTINGS],
  Hosts: [FLEET_SETTINGS, STAGE_SETTINGS],
  Downloads: [DOWNLOAD_SETTINGS, BUNDLE_SETTINGS],
};
