import sys

from jax_engine.serving.cli import main

sys.exit(main())
