"""A SuperNode that answers with one installed ClientApp.

Flower's own program fetches the run's app from the coordinator, even under process isolation, and
listens on a port for whatever executes it. This one speaks the same fleet API and does neither.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node as Identity
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfers
from flwr.supercore.interceptors import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedlens.deploy.invitation import Invitation

LINK_ERRORS = (httpx.HTTPError, transfers.ObjectPullError, transfers.ObjectPushError)
_HEARTBEAT = 10
"""Seconds. The SuperLink counts a node as offline after twice that."""


class Node:
    def __init__(self, invitation: Invitation, key: ec.EllipticCurvePrivateKey) -> None:
        self._public = public_key_to_bytes(key.public_key())
        self._client = FleetHttpClient.from_server_address(
            str(invitation.address),
            insecure=False,
            root_certificates=invitation.certificate.encode(),
            interceptors=[
                RuntimeVersionHttpInterceptor(component_name="SuperNode"),
                NodeAuthHttpInterceptor(key, key.public_key()),
            ],
        )
        self._client._client.follow_redirects = False  # A site calls no host but the invitation's.
        self._me = Identity()
        weakref.finalize(self, self._client.close)

    def leave(self, node_id: int) -> None:
        """Take a node offline.

        It may be so already, or unknown to a SuperLink that has restarted.
        """
        with suppress(httpx.HTTPStatusError):
            self._client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=node_id))

    @contextmanager
    def online(self) -> Iterator[int]:
        request = fleet.ActivateNodeRequest(public_key=self._public, heartbeat_interval=_HEARTBEAT)
        self._me = me = Identity(node_id=self._client.ActivateNode(request).node_id)
        ended, beat = threading.Event(), SendNodeHeartbeatRequest(node=me)
        beat.heartbeat_interval = _HEARTBEAT

        def keep_beating() -> None:
            while not ended.wait(_HEARTBEAT / 2):
                with suppress(httpx.HTTPError):
                    self._client.SendNodeHeartbeat(beat)

        threading.Thread(target=keep_beating, daemon=True).start()
        try:
            yield me.node_id
        except LINK_ERRORS:
            raise
        except BaseException:
            with suppress(httpx.HTTPError):
                self.leave(me.node_id)
            raise
        else:
            self.leave(me.node_id)
        finally:
            ended.set()

    def receive(self) -> Message | None:
        client = self._client
        pulled = client.PullMessages(fleet.PullMessagesRequest(node=self._me))
        if not pulled.messages_list:
            return None
        tree, run = pulled.message_object_trees[0], pulled.messages_list[0].metadata.run_id
        message = transfers.pull_and_inflate_object_from_tree(
            tree,
            calls.make_pull_object_fn_protobuf(client.PullObject, self._me, run),
            calls.make_confirm_message_received_fn_protobuf(
                client.ConfirmMessageReceived, self._me, run
            ),
            return_type=Message,
        )
        message.metadata.__dict__["_message_id"] = tree.object_id
        TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run, self._me.node_id
        return message

    def send(self, reply: Message) -> None:
        reply.metadata.__dict__["_message_id"] = reply.object_id
        with objects.no_object_id_recompute():
            request = fleet.PushMessagesRequest(
                node=self._me,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[objects.get_object_tree(reply)],
            )
            wanted = self._client.PushMessages(request)
            transfers.push_objects(
                objects.get_all_nested_objects(reply),
                calls.make_push_object_fn_protobuf(
                    self._client.PushObject, self._me, reply.metadata.run_id, wanted.session_id
                ),
                object_ids_to_push=set(wanted.objects_to_push),
            )
