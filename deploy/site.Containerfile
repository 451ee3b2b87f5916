# A site in a container. UNTESTED: this image has never been built.
#   docker build -f deploy/site.Containerfile -t fedlens-site .
#   docker run --rm -it -v "$PWD/work:/work" -v /path/to/images:/images:ro fedlens-site \
#       init clinic --invitation invitation.json --data /images
# Then the same with `check` and with `start`. /work keeps the site's key, ledger and cache: never lose it.
FROM python:3.12-slim
RUN useradd --uid 1000 site && install -d -o site /work
COPY pyproject.toml constraints.txt README.md LICENSE Makefile /source/
COPY src /source/src
COPY notebooks /source/notebooks
COPY params /source/params
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source
USER site
WORKDIR /work
ENV HOME=/work
ENTRYPOINT ["fedlens", "site"]
CMD ["start"]
