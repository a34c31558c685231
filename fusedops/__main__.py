from fusedops.cli.app import main

main()
