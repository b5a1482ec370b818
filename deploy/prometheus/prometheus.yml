# Scrapes Caravan workers:  prometheus --config.file=deploy/prometheus/prometheus.yml
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The rules and the dashboard select this job name.
  - job_name: caravan
    static_configs:
      # The --metrics-listen address of each worker.
      - targets: ["127.0.0.1:9464"]
