# Read by Zensical, in `make docs`.
site_name: sb3_lab
use_directory_urls: false  # so that site/index.html opens from the disk

theme:
  font: false  # it would be fetched from the web
  features: [navigation.tabs, navigation.footer, content.code.copy]

extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., envs]
          options:
            docstring_style: sphinx
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorial/first-agent.md
      - tutorial/logged-controller.md
  - How-to:
      - how-to/installing.md
      - how-to/from-sb3.md
      - how-to/your-environment.md
      - how-to/it-does-not-learn.md
      - how-to/ppo.md
      - how-to/masks.md
      - how-to/memory.md
      - how-to/goals.md
      - how-to/cost-limits.md
      - how-to/slow-simulators.md
      - how-to/logged-data.md
      - how-to/batched-environments.md
      - how-to/teams.md
      - how-to/normalizing.md
      - how-to/resuming.md
      - how-to/comparing.md
      - how-to/tuning.md
      - how-to/cores.md
      - how-to/cluster.md
      - how-to/changing-a-loss.md
      - how-to/your-own.md
      - how-to/self-play.md
      - how-to/exporting.md
      - how-to/playing.md
  - Reference:
      - train and evaluate: reference/training.md
      - tune and compare: reference/studies.md
      - reference/configuration.md
      - reference/spaces.md
      - reference/api.md
      - reference/replay.md
      - reference/formats.md
      - reference/environments.md
      - reference/labyrinth.md
      - reference/flappy-bird.md
      - reference/reacher.md
      - reference/glossary.md
  - Explanation:
      - explanation/recipe.md
      - explanation/algorithms.md
      - explanation/baselines.md
      - explanation/compiling.md
      - explanation/compiler.md
      - explanation/labyrinth-agents.md
      - explanation/scores.md
      - explanation/speed.md
      - explanation/architecture.md
      - explanation/development.md
