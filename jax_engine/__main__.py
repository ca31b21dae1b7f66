import sys

from jax_engine.serving.cli.main import main

sys.exit(main())
