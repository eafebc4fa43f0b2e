"""GitHub's JSON for what the loopback server holds, with every field that its description requires."""

OWNER, NAME = "acme", "models"
API = f"/api/v3/repos/{OWNER}/{NAME}"
TIME = "2026-01-01T00:00:00Z"


def _all(names, value):
    return dict.fromkeys(names.split(), value)


def _links(names, base):
    return {f"{name}_url": f"{base}/{name}" for name in names.split()}


def user(url, login):
    kind = "Bot" if login.endswith("[bot]") else "Organization" if login == OWNER else "User"
    home = f"{url}/api/v3/users/{login.removesuffix('[bot]')}"
    links = "avatar events followers following gists html organizations received_events repos starred"
    facts = {"login": login, "type": kind, "id": sum(login.encode()), "node_id": "U", "url": home}
    return facts | _links(f"{links} subscriptions", home) | {"gravatar_id": "", "site_admin": False}


def profile(url, login):
    return (
        user(url, login)
        | _all("name company blog location email hireable bio", None)
        | _all("public_repos public_gists followers following", 0)
        | _all("created_at updated_at", TIME)
    )


def team(url, slug):
    home = f"{url}/api/v3/orgs/{OWNER}/teams/{slug}"
    facts = {"id": 1, "node_id": "T", "url": home, "name": slug.title(), "slug": slug, "type": "organization"}
    rest = {"description": None, "parent": None, "permission": "pull"}
    return facts | rest | _links("html members repositories", home)


def repository(url, owner=OWNER, full=False):
    home = f"{url}/api/v3/repos/{owner}/{NAME}"
    links = """archive assignees blobs branches clone collaborators comments commits compare contents
        contributors deployments downloads events forks git git_commits git_refs git_tags hooks
        issue_comment issue_events issues keys labels languages merges milestones notifications pulls
        releases ssh stargazers statuses subscribers subscription svn tags teams trees"""
    counts = "forks forks_count open_issues open_issues_count size stargazers_count watchers watchers_count"
    return (
        {"id": sum(owner.encode()), "node_id": "R", "name": NAME, "full_name": f"{owner}/{NAME}"}
        | {"url": home, "html_url": f"{url}/{owner}/{NAME}", "owner": user(url, owner)}
        | {"default_branch": "main", "private": True, "fork": owner != OWNER}
        | _links(links, home)
        | _all(counts + " network_count subscribers_count" * full, 0)
        | _all("description homepage language license mirror_url", None)
        | _all("archived disabled has_discussions has_downloads has_issues has_pages has_projects", False)
        | _all("created_at pushed_at updated_at", TIME)
        | {"has_wiki": False}
    )


def branch(url, tip, protected):
    home = f"{url}{API}/commits/{tip}"
    facts = {"url": home, "message": "", "comment_count": 0, "tree": {"sha": tip, "url": home}}
    people = _all("author committer", None)
    commit = {"sha": tip, "node_id": "C", "url": home, "parents": [], "commit": facts | people}
    return {
        "name": "main",
        "commit": commit | people | _links("html comments", home),
        "protected": protected,
        "protection": {"enabled": protected},
        "protection_url": f"{url}{API}/branches/main/protection",
        "_links": _all("html self", home),
    }


def label(url, name):
    facts = {"id": 1, "node_id": "L", "url": f"{url}{API}/labels/1", "name": name, "color": "ededed"}
    return facts | {"description": "", "default": False} | _all("archived_at archived_by", None)


def pull(url, pull, head, base, full=False):
    """`head` and `base` are commits. A list gives fewer fields than a request for one."""
    home = f"{url}{API}/pulls/{pull.number}"

    def end(owner, ref, sha):
        names = {"label": f"{owner}:{ref}", "ref": ref, "sha": sha}
        return names | {"user": user(url, owner), "repo": repository(url, owner)}

    links = "comments commits html issue review_comment review_comments self statuses"
    found = (
        {"id": pull.number, "node_id": "P", "number": pull.number, "url": home}
        | {"html_url": f"{url}/{OWNER}/{NAME}/pull/{pull.number}"}
        | {"issue_url": f"{url}{API}/issues/{pull.number}"}
        | {"state": pull.state, "title": pull.title, "body": pull.body or None, "draft": pull.draft}
        | {"user": user(url, pull.author), "labels": [label(url, name) for name in pull.labels]}
        | {"head": end(pull.owner, pull.head, head), "base": end(OWNER, pull.base, base)}
        | {"merged_at": TIME if pull.merged_head else None}
        | {"closed_at": TIME if pull.state == "closed" else None}
        | {"locked": False, "author_association": "NONE", "_links": _all(links, {"href": home})}
        | _links("comments commits diff patch review_comment review_comments statuses", home)
        | _all("assignee auto_merge merge_commit_sha milestone", None)
        | _all("created_at updated_at", TIME)
    )
    if full:
        found |= _all("additions changed_files comments commits deletions review_comments", 0)
        found |= {"merged": bool(pull.merged_head), "mergeable_state": "unknown"}
        found |= {"mergeable": None, "merged_by": None, "maintainer_can_modify": False}
    return found


def comment(url, number, comment):
    return {
        "id": comment.id,
        "node_id": "C",
        "url": f"{url}{API}/issues/comments/{comment.id}",
        "html_url": f"{url}/{OWNER}/{NAME}/pull/{number}#issuecomment-{comment.id}",
        "issue_url": f"{url}{API}/issues/{number}",
        "user": user(url, comment.author),
        "body": comment.body,
    } | _all("created_at updated_at", TIME)


def event(url, kind, actor, subject=None):
    found = {"id": 1, "node_id": "E", "url": f"{url}{API}/issues/events/1", "event": kind}
    found |= {"actor": user(url, actor), "created_at": TIME}
    if kind in ("labeled", "unlabeled"):
        found["label"] = {"name": subject, "color": "ededed"}
    elif subject:
        _, slash, name = subject.rpartition("/")
        found |= {"requested_team": team(url, name)} if slash else {"requested_reviewer": user(url, name)}
        found["review_requester"] = user(url, actor)
    return found | _all("commit_id commit_url performed_via_github_app", None)
