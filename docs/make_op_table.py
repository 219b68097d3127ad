"""Prints op-table.md from the schemas in the dispatcher."""

import torch

import intel_ext  # noqa: F401

print("# Schemas\n\n`make docs` writes this page. [ops.md](ops.md) describes the ops.\n")
print("| Op | Arguments and result |\n|---|---|")
for schema in sorted(map(str, torch._C._jit_get_all_schemas())):
    name, _, rest = schema.removeprefix("intel_ext::").partition("(")
    if schema.startswith("intel_ext::") and not name.startswith("_") and name != "program":
        print(f"| `{name}` | `({rest}` |")
