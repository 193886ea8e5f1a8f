import type { DistroType } from '../settings/table/cluster.ts';
import { k3d } from './containers/k3d/k3d.ts';
import { kind } from './containers/kind/kind.ts';
import { minikube } from './containers/minikube/minikube.ts';
import type { Distro } from './distro.ts';
import { k3s } from './k3s/k3s.ts';

export const DISTROS: Record<DistroType, Distro> = { k3s, k3d, kind, minikube };
