from gradfit.cli import launch

launch()
