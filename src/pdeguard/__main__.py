from pdeguard.cli import main

main()
