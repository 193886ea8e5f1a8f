import type { Component } from './component.ts';
import { CERT_MANAGER, METRICS_SERVER, TRAEFIK, VPA } from './essentials.ts';
import { ALLOY, LOKI } from './monitoring/logs.ts';
import { PROMETHEUS_STACK } from './monitoring/prometheus.ts';

export const COMPONENTS: Component[] = [PROMETHEUS_STACK, LOKI, ALLOY, METRICS_SERVER, VPA, TRAEFIK, CERT_MANAGER];
