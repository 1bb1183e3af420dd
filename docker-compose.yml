# Four peers train on the bundled WDBC set, and leave their models in out/peer-1 to out/peer-4.
#   docker compose up                    auto, guarded
#   STRATEGY=hdssl docker compose up     gossip ADMM
#   SPLIT=columns docker compose up      each peer holds some of the columns

x-peer: &peer
  image: peerfit
  pull_policy: never
  # Naming a strategy gives consent to an open run, which the papers' strategies are.
  command: peer /site/federation.toml --identity /site --data /site/data.csv --out /out ${STRATEGY:+--allow open}
  depends_on:
    setup:
      condition: service_completed_successfully
  read_only: true
  tmpfs: /tmp
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

services:
  # Stands in for what the four organisations would do beforehand. It is root, to hand out files.
  setup:
    image: peerfit
    build: .
    pull_policy: never
    user: root
    network_mode: none
    environment:
      STRATEGY: ${STRATEGY:-auto}
      SPLIT: ${SPLIT:-rows}
    entrypoint: [sh, -ec]
    command:
      - |
        # The checkout's owner owns these folders, and so can delete what the peers write in them.
        chown --reference /checkout-file /out
        install -d -m 775 -o "$$(stat -c %u /checkout-file)" -g 10001 $$(seq -f /out/peer-%g 4)
        peerfit split --peers 4 --host '{name}' --strategy "$$STRATEGY" --split "$$SPLIT" \
          --out /tmp/new >/tmp/log 2>&1 || { cat /tmp/log; exit 2; }
        for peer in $$(seq -f peer-%g 4); do
          find /sites/$$peer -mindepth 1 -delete
          cp -p /tmp/new/federation.toml /tmp/new/$$peer/* /sites/$$peer
          chown -R 10001:10001 /sites/$$peer
        done
        rm -r /tmp/new
        echo "Dealt WDBC by $$SPLIT among four peers, for $$STRATEGY."
    volumes:
      - ./docker-compose.yml:/checkout-file:ro
      - ./out:/out
      - peer-1:/sites/peer-1
      - peer-2:/sites/peer-2
      - peer-3:/sites/peer-3
      - peer-4:/sites/peer-4

  peer-1:
    <<: *peer
    volumes: ["peer-1:/site", "./out/peer-1:/out"]
  peer-2:
    <<: *peer
    volumes: ["peer-2:/site", "./out/peer-2:/out"]
  peer-3:
    <<: *peer
    volumes: ["peer-3:/site", "./out/peer-3:/out"]
  peer-4:
    <<: *peer
    volumes: ["peer-4:/site", "./out/peer-4:/out"]

  # Most of what the peers write is for their own user alone, so this hands it over.
  finish:
    image: peerfit
    pull_policy: never
    user: root
    network_mode: none
    entrypoint: [chown, -hR, --reference, /checkout-file, /out]
    command: []
    depends_on:
      peer-1: &done {condition: service_completed_successfully}
      peer-2: *done
      peer-3: *done
      peer-4: *done
    volumes: ["./docker-compose.yml:/checkout-file:ro", "./out:/out"]

networks:
  default:
    internal: true

# Each holds one peer's key, rows and ledger.
volumes:
  peer-1:
  peer-2:
  peer-3:
  peer-4:
