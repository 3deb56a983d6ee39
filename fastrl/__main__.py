import sys

from fastrl._cli.main import main

sys.exit(main())
