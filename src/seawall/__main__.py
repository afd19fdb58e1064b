from seawall.cli import main

main(prog_name="seawall")
