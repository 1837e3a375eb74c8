"""Looks into the places that the tests publish to."""

import hashlib
import json

from forge import installed

from mpiforge.base import conda as rattler

INDEX = "linux-64/repodata.json"


class Place:
    """A folder or a path in a bucket, as the tests look into it."""

    def __init__(self, forge, s3=None, bucket=None, name="team"):
        self.forge, self.s3, self.bucket, self.name = forge, s3, bucket, name
        self.folder = forge.root / name
        self.address = f"s3://{bucket}/{name}" if s3 else str(self.folder)

    def beside(self, name):
        return Place(self.forge, self.s3, self.bucket, name)

    def stamps(self):
        """Return each file's name, with something that changes whenever it is written."""
        if self.s3:
            objects = self.s3.objects(self.bucket).items()
            start = f"{self.name}/"
            return {k[len(start) :]: o["LastModified"] for k, o in objects if k.startswith(start)}
        paths = (path for path in self.folder.rglob("[!.]*") if path.is_file())
        return {str(path.relative_to(self.folder)): path.stat().st_mtime_ns for path in paths}

    def read(self, name):
        if self.s3:
            return self.s3.read(self.bucket, f"{self.name}/{name}")
        return (self.folder / name).read_bytes()

    def write(self, name, data):
        if self.s3:
            self.s3.client.put_object(Bucket=self.bucket, Key=f"{self.name}/{name}", Body=data)
        else:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)

    def listed(self):
        return json.loads(self.read(INDEX))["packages.conda"]

    def install_app(self):
        """Check every listed file, install from a copy, and return the build number of `app`."""
        copy = self.forge.root / f"copy-{len([*self.forge.root.glob('copy-*')])}"
        for name in self.stamps():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(self.read(name))
        for file, entry in self.listed().items():
            path = copy / "linux-64" / file
            assert hashlib.sha256(path.read_bytes()).hexdigest() == entry["sha256"]
            assert path.with_suffix(".record.json").exists()
        solution = rattler.solve(["app"], [copy.as_uri()], "linux-64", {})
        rattler.install(solution, copy / "env", "linux-64")
        assert installed(copy / "env").keys() == {"zlow", "mid", "app"}
        return int(installed(copy / "env")["app"].rpartition("_")[2])


def uploads(forge, *arguments):
    return [row["file"] for row in forge.json("publish", *arguments) if row["action"] == "upload"]
