"""python -m tools.mutation_testing [WORD ...]: all mutations, or those with a WORD in the name."""

import sys

from tools.mutation_testing.mutations import MUTATIONS
from tools.mutation_testing.runner import run_mutations

if __name__ == "__main__":
    words = sys.argv[1:] or [""]
    selected = [mutation for mutation in MUTATIONS if any(word in mutation.name for word in words)]
    if not selected:
        sys.exit(f"no mutation has {' or '.join(words)} in its name; see {__package__}.mutations")
    sys.exit(0 if run_mutations(selected) else 1)
