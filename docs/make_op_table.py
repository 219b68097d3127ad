"""Prints op-table.md from the schemas in the dispatcher."""

import torch

import intel_ext  # noqa: F401

print("# Schemas\n\n`make docs` writes this page. [ops.md](ops.md) describes the ops.\n")
print("| Op | Arguments and result |\n|---|---|")
schemas, namesakes = sorted(map(str, torch._C._jit_get_all_schemas())), []
for schema in schemas:
    name, _, rest = schema.removeprefix("intel_ext::").partition("(")
    if not schema.startswith("intel_ext::") or name.startswith("_") or name == "program":
        continue
    if f"aten::{name}({rest}" in schemas:
        namesakes.append(f"`{name}`")
    else:
        print(f"| `{name}` | `({rest}` |")
print(f"\nThese have their stock ops' schemas: {', '.join(namesakes)}.")
