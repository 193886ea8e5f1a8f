import type { DistroType } from '../settings/table/cluster.ts';
import type { Distro } from './distro.ts';
import { k3d } from './k3d/k3d.ts';
import { k3s } from './k3s/k3s.ts';
import { kind } from './kind/kind.ts';
import { minikube } from './minikube/minikube.ts';

export const DISTROS: Record<DistroType, Distro> = { k3s, k3d, kind, minikube };
