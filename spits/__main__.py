import sys

from spits.cli.main import main

sys.exit(main())
