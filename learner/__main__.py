from learner.cli.commands import main

main()
