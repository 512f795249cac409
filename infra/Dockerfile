# From the repository's root:
#
#     docker build -f infra/Dockerfile --target slim -t modelyard .               # every service but the uploader
#     docker build -f infra/Dockerfile --target uploader -t modelyard-uploader .  # adds torch
#
# Both run with a read-only root, given writable volumes at /var/lib/modelyard and /tmp.

# Any image with sh and Python 3.11 or later, as `python3` with its `venv` module.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS environment
ENV PATH=/opt/modelyard/bin:$PATH
# Under a read-only root Python cannot cache bytecode, and the official images come without any.
RUN python3 -m venv /opt/modelyard \
 && { python -m compileall -qq -j 0 -x '/tests?/' "$(python -c 'import os; print(os.path.dirname(os.__file__))')" || true; } \
 && echo 'modelyard:x:2000:0::/var/lib/modelyard:/bin/false' >>/etc/passwd \
 && mkdir -p /var/lib/modelyard \
 && chown 2000:0 /var/lib/modelyard \
 && chmod 770 /var/lib/modelyard
ENV HOME=/var/lib/modelyard MODELYARD_HOME=/var/lib/modelyard PYTHONUNBUFFERED=1
WORKDIR /
ENTRYPOINT ["modelyard"]
CMD ["--help"]

FROM environment AS wheel
# For a mirror, a wheelhouse, or another build of torch. `docker history` shows these, so keep passwords out of them.
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_NO_INDEX
COPY pyproject.toml README.md LICENSE /source/
COPY shared /source/shared
COPY services /source/services
COPY cli /source/cli
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

# Dependencies are installed for an all but empty copy of the project, so that a change to the code keeps their layers.
FROM environment AS slim-dependencies
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_NO_INDEX
COPY pyproject.toml constraints.txt /opt/project/
RUN cd /opt/project \
 && mkdir -p shared/modelyard \
 && echo '__version__ = "0"' >shared/modelyard/version.py \
 && touch README.md \
 && pip install --no-cache-dir --no-compile --constraint constraints.txt '.[gateway,deployer,checker,evaluator,reaper,arena]' \
 && { python -m compileall -qq -j 0 -x '/tests?/' /opt/modelyard/lib || true; }

FROM slim-dependencies AS uploader-dependencies
ARG PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_NO_INDEX
# Libraries ship a few files for newer Pythons, which do not compile.
RUN cd /opt/project \
 && pip install --no-cache-dir --no-compile --constraint constraints.txt '.[uploader,engine]' \
 && { python -m compileall -qq -j 0 -x '/tests?/' /opt/modelyard/lib || true; }

FROM slim-dependencies AS slim
COPY --from=wheel /wheel /opt/project/dist
RUN pip install --no-cache-dir --no-index --no-deps /opt/project/dist/*.whl
USER 2000:0

FROM uploader-dependencies AS uploader
COPY --from=wheel /wheel /opt/project/dist
RUN pip install --no-cache-dir --no-index --no-deps /opt/project/dist/*.whl
USER 2000:0
