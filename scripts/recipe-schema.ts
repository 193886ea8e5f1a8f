// Writes docs/apps/recipe.schema.json: npx bun scripts/recipe-schema.ts
import { writeFileSync } from 'node:fs';
import { jsonSchema } from '../src/apps/recipes/schema.ts';

writeFileSync(
  new URL('../docs/apps/recipe.schema.json', import.meta.url),
  `${JSON.stringify(jsonSchema(), null, 2)}\n`,
);
