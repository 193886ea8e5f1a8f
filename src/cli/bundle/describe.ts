import type { Bundle } from '../../bundle/open.ts';
import { table } from '../output/text.ts';

export const megabytes = (bytes: number): string => `${(bytes / 1e6).toFixed(1)} MB`;

export function describeBundle(bundle: Bundle): string {
  return table([
    ['Made', bundle.createdAt],
    ['CPU', bundle.arch],
    ['Slipway', `${bundle.slipway} for ${bundle.platform}`],
    ['k3s', bundle.k3s],
    ['Agent', bundle.agent?.image ?? 'none'],
    ['Components', bundle.components.join(', ') || 'none'],
    ['Apps', bundle.apps.join(', ') || 'none'],
    ['Size', `${megabytes(bundle.files.reduce((sum, { size }) => sum + size, 0))} in ${bundle.files.length} files`],
  ]);
}
