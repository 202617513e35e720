# From the repository's root: docker build -f deploy/Dockerfile -t gsadist .
FROM python:3.13-slim
COPY pyproject.toml README.md /source/
COPY gsadist /source/gsadist
RUN pip install --no-cache-dir "/source[s3,sbml]" && useradd --create-home --uid 1000 modeller \
    && install -d -o modeller /data
USER modeller
WORKDIR /data
CMD ["gsadist", "--help"]
