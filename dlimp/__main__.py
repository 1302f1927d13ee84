from dlimp._cli import main

raise SystemExit(main())
