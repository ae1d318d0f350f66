import {
  createRegistry,
  type DescFile,
  type DescService,
  type MessageInitShape,
  toBinary,
} from '@bufbuild/protobuf';
import { FileDescriptorProtoSchema } from '@bufbuild/protobuf/wkt';
import { Code, type ServiceImpl } from '@connectrpc/connect';
import type {
  ServerReflection,
  ServerReflectionRequest,
  ServerReflectionResponseSchema,
} from './gen/grpc/reflection/v1/reflection_pb.ts';

type Answer = MessageInitShape<typeof ServerReflectionResponseSchema>['messageResponse'];

export function reflectionService(
  services: readonly DescService[],
): ServiceImpl<typeof ServerReflection> {
  const registry = createRegistry(...services.map(({ file }) => file));

  const answer = ({ messageRequest: question }: ServerReflectionRequest): Answer => {
    switch (question.case) {
      case 'listServices': {
        const service = services.map(({ typeName }) => ({ name: typeName }));
        return { case: 'listServicesResponse', value: { service } };
      }
      case 'fileByFilename':
        return describe(services.find(({ file }) => file.proto.name === question.value)?.file);
      case 'fileContainingSymbol': {
        // The registry knows a method only by its service.
        const parent = question.value.replace(/\.[^.]*$/, '');
        return describe((registry.get(question.value) ?? registry.get(parent))?.file);
      }
      case undefined:
        return describe(undefined);
    }
  };

  return {
    async *serverReflectionInfo(requests) {
      for await (const request of requests) {
        yield {
          validHost: request.host,
          originalRequest: request,
          messageResponse: answer(request),
        };
      }
    },
  };
}

function describe(file: DescFile | undefined): Answer {
  if (!file)
    return {
      case: 'errorResponse',
      value: { errorCode: Code.NotFound, errorMessage: 'not found' },
    };
  const fileDescriptorProto = [toBinary(FileDescriptorProtoSchema, file.proto)];
  return { case: 'fileDescriptorResponse', value: { fileDescriptorProto } };
}
