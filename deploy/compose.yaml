# Two stateless replicas behind nginx, on PostgreSQL and SeaweedFS. docs/operations.md says how to start it.
name: weightsvc

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: weightsvc
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?Set S3_SECRET in deploy/.env}

services:
  proxy:
    image: nginx:1.28-alpine
    restart: unless-stopped
    ports: ["${LISTEN:-127.0.0.1:8470}:8470"]
    volumes: ["./nginx.conf:/etc/nginx/conf.d/default.conf:ro"]
    depends_on:
      replica: { condition: service_healthy }

  replica:
    build: ..
    restart: unless-stopped
    deploy: { replicas: 2 }
    command: [serve, --host, 0.0.0.0]
    # Longer than the 30 seconds that requests in flight get.
    stop_grace_period: 40s
    environment:
      <<: *s3-keys
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_REGION: us-east-1
      WEIGHTSVC_STORAGE_URL: s3://weights/registry
      WEIGHTSVC_DATABASE_URL: postgresql://weightsvc@catalog/weightsvc
      PGPASSWORD: &database-password ${DATABASE_PASSWORD:?Set DATABASE_PASSWORD in deploy/.env}
      WEIGHTSVC_ADMIN_TOKEN: ${WEIGHTSVC_ADMIN_TOKEN:?Set WEIGHTSVC_ADMIN_TOKEN in deploy/.env}
    depends_on:
      catalog: { condition: service_healthy }
      s3: { condition: service_started }

  catalog:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: weightsvc
      POSTGRES_PASSWORD: *database-password
    volumes: ["catalog:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, weightsvc]
      interval: 5s
      retries: 20

  # The one way to the storage.
  s3:
    image: nginx:1.28-alpine
    restart: unless-stopped
    volumes: ["./s3.conf:/etc/nginx/nginx.conf:ro", "sockets:/sockets:ro"]
    depends_on:
      storage: { condition: service_healthy }

  storage:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 port asks for keys, and SeaweedFS opens a gRPC port on every address on which it opens that.
    # So it gets no network, and offers S3 on a Unix socket.
    network_mode: none
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.localSocket=/tmp/s3.sock
      - -s3.port.iceberg=0
    environment: *s3-keys
    # A volume takes the mode of the directory that it covers, so SeaweedFS's user may write to this one.
    volumes: ["storage:/data", "sockets:/tmp"]
    # It also makes the bucket, without which a replica does not start.
    healthcheck:
      test: >-
        wget -q -O /dev/null http://127.0.0.1:8333/status &&
        { wget -q -O /dev/null http://127.0.0.1:8888/buckets/weights/ ||
        { echo 's3.bucket.create -name weights' | weed shell -master=127.0.0.1:9333; false; }; }
      interval: 5s
      retries: 20

volumes:
  catalog:
  sockets:
  storage:
