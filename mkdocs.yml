site_name: anabranch
strict: true

theme:
  name: material
  font: false # nothing from other hosts
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: teal }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal }

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_", "^__(aiter|iter|await|call)__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: true
            show_signature_annotations: true
            show_source: false

nav:
  - index.md
  - Guide:
      - guide/1-first-stream.md
      - guide/2-reading-a-run.md
      - guide/3-models-and-tools.md
      - guide/4-conversations.md
      - guide/5-growing.md
      - guide/6-serving.md
  - Recipes:
      - recipes/hand-offs.md
      - recipes/approval.md
      - recipes/mcp.md
      - recipes/fallback.md
      - recipes/budgets.md
      - recipes/long-histories.md
      - recipes/memory.md
      - recipes/voice.md
      - recipes/run-ahead.md
      - recipes/flask.md
  - Topics:
      - promises.md
      - graphs.md
      - messages.md
      - models.md
      - structured-output.md
      - tools.md
      - pausing.md
      - savers.md
      - transformers.md
      - filters.md
      - flat-events.md
      - testing.md
      - recordings.md
      - view.md
      - cli.md
      - observability.md
  - Serving:
      - server.md
      - page.md
      - streams.md
      - clients.md
      - remote.md
      - ag-ui-and-ai-sdk.md
      - deployment.md
  - LangGraph:
      - langgraph.md
      - projects.md
      - migration.md
  - Reference:
      - api/graphs.md
      - api/runs.md
      - api/messages.md
      - api/tools.md
      - api/threads.md
      - api/transformers.md
      - api/events.md
      - api/errors.md
      - api/integrations.md
      - api/server.md
      - api/client.md
      - api/testing.md
  - Inside:
      - performance.md
      - architecture.md
      - checkpoint-format.md
