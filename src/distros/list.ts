import type { DistroType } from '../settings/table/cluster.ts';
import { k3d } from './containers/k3d.ts';
import { kind } from './containers/kind.ts';
import { minikube } from './containers/minikube.ts';
import type { Distro } from './distro.ts';
import { k3s } from './k3s/k3s.ts';

export const DISTROS: Record<DistroType, Distro> = { k3s, k3d, kind, minikube };
