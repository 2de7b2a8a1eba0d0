global:
  scrape_interval: 5s

scrape_configs:
  - job_name: nibble
    static_configs:
      - targets: [nibble:8000]
